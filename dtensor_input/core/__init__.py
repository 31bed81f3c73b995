"""Errors, types, trees and buffers, which every layer uses."""
