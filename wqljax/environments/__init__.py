"""Other libraries' environments, checked and stepped alike for tabular and deep agents."""
