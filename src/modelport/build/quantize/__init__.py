"""The search for a mix of precisions that passes the gate. It knows no backend."""
