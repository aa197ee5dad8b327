"""A PyMC graph in; base, terms and row formulas out. Only this folder reads graphs."""
