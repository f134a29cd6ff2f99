"""Upload a photo and get it back filtered, from whichever device is free."""
