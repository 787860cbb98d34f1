"""Makes a template that runs a Compose stack, out of a template with Docker and the stack's images.

Each image goes in whole, as the ext4 file that it would be as a template. So it has the same chunks in every
stack and in that template, and is stored once. The guest mounts it, and Docker takes it for a layer.
"""

from sandfleet_templates.compose.assembly import assemble
from sandfleet_templates.compose.programs import REPORT, START

__all__ = ["REPORT", "START", "assemble"]
