from speechrt_triton.front import OfflineFront

TritonPythonModel = OfflineFront
