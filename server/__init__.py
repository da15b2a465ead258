"""The front end: api/ speaks HTTP, and text/ turns text into tokens and back."""
