"""`steerq demo`: a scripted agent, steered through a real throwaway server."""
