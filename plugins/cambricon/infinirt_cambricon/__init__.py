"""Cambricon MLUs, through CNRT: queues are streams, notifiers events, and TaskTopo graphs.

Not verified on hardware.
"""

from infinirt_cambricon.cnrt import load_cnrt


def plugin() -> object:
    load_cnrt()
    from infinirt_cambricon.hooks import Cambricon

    return Cambricon()
