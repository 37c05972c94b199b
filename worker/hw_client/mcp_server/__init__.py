"""`hw-sandbox mcp`: one lasting folder and one session, as tools for a model. Only `server` imports the SDK."""
