from speechrt_triton.step import StepModel

TritonPythonModel = StepModel
