"""Converts patterns, as JavaScript, Python and Rust write them, to the regexes that llguidance compiles.

llguidance takes the syntax of Rust's regex crate, without look-around. `parser` reads a pattern into a
`tree`, and `convert` turns that tree into regexes without anchors or look-around, where need be through an
`automaton`.
"""
