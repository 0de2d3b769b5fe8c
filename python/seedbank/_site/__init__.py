"""What `seedbank exec` puts on the path of every Python that its command starts.

Such a Python may be old, lack the package or never train. So these files import only the standard
library, and little of it.
"""
