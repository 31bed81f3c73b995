"""Host arrays -> device slices -> DTensors."""
