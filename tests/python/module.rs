//! Links the library as an extension module for test_module.py, without compiling it a second time as maturin would.

extern crate d2hu;
