"""kenroute inside other frameworks."""
