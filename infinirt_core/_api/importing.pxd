from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._engine.checks cimport wrong_type
from infinirt_core._engine.context cimport Context
from infinirt_core._interop.dlpack cimport device_for, import_tensor
