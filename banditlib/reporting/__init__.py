"""Reading a run and presenting it. Nothing here needs a JVM."""
