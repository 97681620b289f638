# How a call of a native function is followed.
cpdef enum Rule:
    IMPURE
    # The function depends on its arguments, with all that lies in their containers.
    PURE
    # The function looks only at its arguments' classes, or keeps the arguments for later.
    SHALLOW
    # The function may change its first argument, a container.
    CHANGING
    # The function is infinirt's, a watched library's, that of a library that only lends arrays, or an extension's.
    OWN
    LIBRARY
    LENDER
    EXTENSION
    # The rest are each followed in their own way.
    GET_ATTRIBUTE
    GET_ATTRIBUTES
    GET_DESCRIBED
    SET_ATTRIBUTE
    SETTER
    FORMAT
    IMPORT
    ATTRIBUTES
    GET_ITEM
    SET_ITEM
    LENGTH
    IDENTITY
    FORWARD
    CACHE
    CONTEXT
    SETTING
    ABSTRACT
    WARN
    LOCK
