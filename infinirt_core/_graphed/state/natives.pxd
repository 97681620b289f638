# How a call of a native function is followed.
cpdef enum Rule:
    IMPURE
    # It depends on its arguments, with all that lies in their containers.
    PURE
    # It looks only at their classes, or keeps them for later.
    SHALLOW
    # It may change its first argument, a container.
    CHANGING
    # It is infinirt's own, a library's whose plugin watches its work or only lends its arrays, or another extension's.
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
