"""How an option is declared, and what other runners call ours."""
