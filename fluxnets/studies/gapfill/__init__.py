"""Gap-filling of NEE, LE and H, with annual budgets and skill on artificial gaps."""
