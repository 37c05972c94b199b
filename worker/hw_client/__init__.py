"""The API's side of the sandbox: the dispatch gate, the client, and the `hw-sandbox` command."""
