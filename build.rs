//! Generates the gRPC code with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, io, path::Path};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = fs::read_dir("proto/seedbank/v1")?.map(|entry| Ok(entry?.path()));
    let mut files = files.collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|it| it == "proto"));
    files.sort();
    let descriptors = protox::compile(files, ["proto"])?;
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    tonic_prost_build::configure()
        // A retry is recognized by the hash of its encoding, which must not vary.
        .btree_map(".")
        .bytes(".")
        .codec_path("super::Codec")
        .compile_fds(descriptors)?;
    Ok(())
}
