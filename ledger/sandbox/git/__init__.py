"""What git needs to work in the sandbox as it does outside, and what keeps that safe."""
