"""The generators inside this process, and the scopes that key their draws. It needs no server."""
