"""Reading an iterator inside `tf.function`.

To a traced function an iterator is a handle that refers to nothing (`traced`). As the function is
launched, the handle is exchanged for device queues (`launch`, `queues`). Python fills them
beforehand if the number of reads is known (`reads`), else on request (`on_request`). One plain
`next` becomes an input instead (`rewrite`).

So TensorFlow's threads never run Python, which would deadlock: `print(loss)` and
`dtensor.unpack` hold the GIL while they wait for a step.
"""
