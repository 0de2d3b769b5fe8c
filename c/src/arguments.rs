//! Reading what C has passed.

use std::ffi::{CStr, c_char};

use crate::status::{Failure, Result};

/// A string, which the call does not keep.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn optional(&self, what: &str) -> Result<Option<&str>> {
        // SAFETY: only C makes a `Text`, and the header asks for a string that ends in a zero.
        let bytes = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        let text = bytes.map(CStr::to_str).transpose();
        text.map_err(|_| Failure::invalid(format!("the {what} is not UTF-8")))
    }

    pub fn required(&self, what: &str) -> Result<&str> {
        required(self.optional(what)?, what)
    }
}

#[inline]
pub fn required<T>(pointer: Option<T>, what: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::invalid(format!("the {what} is NULL")))
}
