"""What `doctor` examines and what `demo` plays."""
