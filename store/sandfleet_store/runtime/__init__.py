"""What every server and worker needs: settings, logging, serving, Redis, retries and asyncio helpers."""
