"""Text generation, from a folder as Optimum or onnxruntime-genai's builder writes it."""
