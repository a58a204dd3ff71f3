from dataclasses import dataclass, field

from jumar.devices.device import Device
from jumar.types import Alone, Peers


@dataclass(frozen=True)
class Mesh:
    """This rank's place in the job."""

    device: Device
    peers: Peers = field(default_factory=Alone)

    @property
    def data_size(self) -> int:
        """How many different micro-batches run at once."""
        return self.peers.size

    @property
    def data_rank(self) -> int:
        return self.peers.rank
