"""Reading a pipeline through the tf.data service."""
