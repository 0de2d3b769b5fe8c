//! Certificates that last as long as a test.

use std::fs;
use std::ops::Range;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

/// Writes `AUTHORITY.pem`, and `NAME.pem` and `NAME.key` for 127.0.0.1 for each of `names`.
pub fn issue(folder: &Path, authority: &str, names: &[&str]) {
    issue_for(2000..3000, folder, authority, names);
}

/// Like `issue`, for certificates that are valid from one New Year to another.
pub fn issue_for(years: Range<i32>, folder: &Path, authority: &str, names: &[&str]) {
    let named = |name: &str, hosts: &[String]| {
        let mut params = CertificateParams::new(hosts).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = date_time_ymd(years.start, 1, 1);
        params.not_after = date_time_ymd(years.end, 1, 1);
        params
    };
    let mut params = named(authority, &[]);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::write(folder.join(format!("{authority}.pem")), issuer.pem()).unwrap();
    for name in names {
        let key = KeyPair::generate().unwrap();
        let certificate = named(name, &["127.0.0.1".into()]).signed_by(&key, &issuer).unwrap();
        fs::write(folder.join(format!("{name}.pem")), certificate.pem()).unwrap();
        fs::write(folder.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}
