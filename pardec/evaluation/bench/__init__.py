"""Fair speed tables: the protocol, its records, and the reports made from them."""
