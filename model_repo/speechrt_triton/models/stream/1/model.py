from speechrt_triton.front import StreamingFront

TritonPythonModel = StreamingFront
