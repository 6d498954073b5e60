"""The page that shows a run pass by pass."""
