"""Keys, encryption, certificates and tenants' secrets."""
