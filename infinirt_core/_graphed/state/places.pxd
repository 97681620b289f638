# Where Python's objects keep what a guard reads of them. NULL means that no one word has it.
cdef extern from *:
    """
    #include "structmember.h"
    #define infinirt_field(type, owner, name) ((size_t*)&((type*)(owner))->name)
    static inline size_t* infinirt_slot_place(PyObject* owner, PyObject* descriptor) {
        if (Py_TYPE(descriptor) != &PyMemberDescr_Type) return NULL;
        PyMemberDef* member = ((PyMemberDescrObject*)descriptor)->d_member;
        int is_object = member->type == T_OBJECT || member->type == T_OBJECT_EX;
        if (!is_object || !PyObject_TypeCheck(owner, PyDescr_TYPE(descriptor))) return NULL;
        return (size_t*)((char*)owner + member->offset);
    }
    #define infinirt_class_place(owner) infinirt_field(PyObject, owner, ob_type)
    #define infinirt_size_place(owner) infinirt_field(PyVarObject, owner, ob_size)
    #define infinirt_items_place(owner) infinirt_field(PyListObject, owner, ob_item)
    #define infinirt_referent_place(owner) infinirt_field(PyWeakReference, owner, wr_object)
    #define infinirt_mro_place(owner) infinirt_field(PyTypeObject, owner, tp_mro)
    #define infinirt_content_place(owner) infinirt_field(PyCellObject, owner, ob_ref)
    #define infinirt_code_place(owner) infinirt_field(PyFunctionObject, owner, func_code)
    #define infinirt_defaults_place(owner) infinirt_field(PyFunctionObject, owner, func_defaults)
    #define infinirt_keyword_defaults_place(owner) infinirt_field(PyFunctionObject, owner, func_kwdefaults)
    #define infinirt_attributes_place(owner) \
        (PyType_Check(owner) ? infinirt_field(PyTypeObject, owner, tp_dict) : (size_t*)_PyObject_GetDictPtr(owner))
    #if PY_VERSION_HEX >= 0x030C0000
    #define infinirt_version_place(owner) NULL
    #else
    #define infinirt_version_place(owner) infinirt_field(PyDictObject, owner, ma_version_tag)
    #endif
    """
    size_t* slot_place "infinirt_slot_place"(object, object)
    size_t* class_place "infinirt_class_place"(object)
    size_t* size_place "infinirt_size_place"(object)
    size_t* items_place "infinirt_items_place"(object)
    size_t* referent_place "infinirt_referent_place"(object)
    size_t* mro_place "infinirt_mro_place"(object)
    size_t* content_place "infinirt_content_place"(object)
    size_t* code_place "infinirt_code_place"(object)
    size_t* defaults_place "infinirt_defaults_place"(object)
    size_t* keyword_defaults_place "infinirt_keyword_defaults_place"(object)
    size_t* attributes_place "infinirt_attributes_place"(object)
    size_t* version_place "infinirt_version_place"(object)
