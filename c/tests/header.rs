//! The header in the repository is the one that the sources give.

use std::{env, fs};

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("SEEDBANK_WRITE_HEADER").is_some() {
        fs::write("seedbank.h", &generated).unwrap();
    }
    let is_current = fs::read("seedbank.h").unwrap() == generated;
    assert!(is_current, "run this test again with SEEDBANK_WRITE_HEADER=1");
}
