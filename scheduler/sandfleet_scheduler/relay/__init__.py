"""Control of sandboxes, and requests to the workers that run them."""
