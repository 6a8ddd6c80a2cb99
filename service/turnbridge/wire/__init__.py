"""The JSON and MessagePack types of the public contract, shared by the server and the client."""
