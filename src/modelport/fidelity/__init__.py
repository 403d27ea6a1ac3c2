"""How close an artifact's outputs are to the source's, in what their user relies on."""
