//! Any bytes, read as a state file: no panic, and what is read survives being exported.

#![no_main]

use seedbank::formats::{Format, SavedState};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for saved in SavedState::from_bytes(bytes).iter().flatten().take(2) {
        let fingerprint = saved.fingerprint();
        let Ok(hosted) = saved.to_device_state() else { continue };
        for format in [Format::Json, Format::PaddleText, Format::PaddlePickle] {
            let again = SavedState::from_bytes(&format.export(&hosted.state).unwrap()).unwrap();
            assert_eq!(again[0].fingerprint(), fingerprint, "{format}");
        }
    }
});
