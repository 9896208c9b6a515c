// Package paymentsv1 is generated from payments.proto by protoc, with the plugins go, go-grpc and
// both versions of connect-go, each given paths=source_relative. Version 2 of connect-go is also
// given package_suffix=connectv2.
package paymentsv1
