"""HTTP requests, retries and streams, for the blocking and the asyncio client alike."""
