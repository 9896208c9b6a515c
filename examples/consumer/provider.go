package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
)

var (
	errDeclined = errors.New("the provider declined the payment")
	errBusy     = errors.New("the provider is busy, and took nothing")
)

// provider stands in for a payment provider, with a line in a file for each charge.
// It does not deduplicate: a second call would be a second charge.
type provider struct {
	file string
	busy func() bool
}

func (p provider) charge(reference string, cents int) (id string, err error) {
	if cents <= 0 || cents > 100_000 {
		return "", errDeclined
	} else if p.busy() {
		return "", errBusy
	}
	charges, err := p.charges()
	if err != nil {
		return "", err
	}
	file, err := os.OpenFile(p.file, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return "", err
	}
	id = fmt.Sprint("ch_", strings.Count(charges, "\n")+1)
	_, err = fmt.Fprintln(file, reference, id, cents)
	return id, errors.Join(err, file.Sync(), file.Close())
}

func (p provider) find(reference string) (id string, found bool, err error) {
	charges, err := p.charges()
	_, rest, found := strings.Cut(charges, reference+" ")
	id, _, _ = strings.Cut(rest, " ")
	return id, found, err
}

func (p provider) charges() (string, error) {
	data, err := os.ReadFile(p.file)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(data), err
}
