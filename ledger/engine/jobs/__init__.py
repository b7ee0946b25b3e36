"""What a run needs once it outlasts a call: input, live output, and word of what it left behind."""
