"""Container images in, templates' root file systems out.

The SDK packs an image into one file and uploads it. A worker calls
`import_image(file, out)`, which trusts nothing in it, and gets the ext4 file and an `ImportedImage`, whose
JSON can be stored with the version. Both block; `import_image` ends with `rootfs.Cancelled` once
`cancel` is set. `InvalidRequest` and `TooLarge` are the user's errors, and no file stays after an error.

An image that is compressed as a whole is first unpacked beside `out`, so allow for twice its size there.
"""

from sandfleet.models.oci.config import ImageConfig
from sandfleet_templates.oci.importer import ImportedImage, import_image
from sandfleet_templates.oci.packages import InstalledPackage, list_packages

__all__ = ["ImageConfig", "ImportedImage", "InstalledPackage", "import_image", "list_packages"]
