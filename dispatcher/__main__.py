"""`python -m dispatcher` in a checkout is the `dtensor-input` command."""

import runpy

runpy.run_module("dtensor_input.command", run_name="__main__", alter_sys=True)
