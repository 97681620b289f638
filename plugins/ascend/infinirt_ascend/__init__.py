"""Huawei Ascend NPUs, through CANN's AscendCL. Not verified on hardware."""

from infinirt_ascend.acl import load_acl


def plugin() -> object:
    load_acl()
    from infinirt_ascend.hooks import Ascend

    return Ascend()
