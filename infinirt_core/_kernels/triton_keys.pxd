from infinirt_core._memory.region cimport Region, address_of
