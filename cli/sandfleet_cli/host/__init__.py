"""The commands that need the whole product, because they run a fleet or a part of one here."""
