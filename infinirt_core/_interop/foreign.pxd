from infinirt_core._engine.context cimport Context
from infinirt_core._engine.queue cimport Queue
from infinirt_core._memory.layout cimport TensorRegion

cpdef TensorRegion device_array(Context context, value, Queue queue)
