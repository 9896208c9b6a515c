package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

var errDeclined = errors.New("the card was declined")

// provider stands in for a payment provider, with a line in a file for each charge and each receipt.
// It knows a repeated receipt by its reference. It does not know a repeated charge.
type provider struct{ dir string }

func (p provider) charge(reference string, cents int) (chargeID string, err error) {
	crashPoint("before-charge")
	if cents <= 0 || cents > 100_000 {
		return "", errDeclined
	}
	chargeID = "ch_" + reference[len(reference)-8:]
	err = p.add("charges", reference, chargeID, cents)
	crashPoint("after-charge")
	return chargeID, err
}

// findCharge returns "" if there is none.
func (p provider) findCharge(reference string) (chargeID string, err error) {
	return p.find("charges", reference)
}

func (p provider) sendReceipt(reference, email, chargeID string) error {
	crashPoint("before-receipt")
	sent, err := p.find("receipts", reference)
	if err != nil || sent != "" {
		return err
	}
	err = p.add("receipts", reference, chargeID, email)
	crashPoint("after-receipt")
	return err
}

func (p provider) add(list string, fields ...any) error {
	file, err := os.OpenFile(filepath.Join(p.dir, list), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, fields...)
	return errors.Join(err, file.Sync(), file.Close())
}

// find returns the charge's ID from the line with a reference, or "".
func (p provider) find(list, reference string) (chargeID string, err error) {
	lines, err := p.read(list)
	_, rest, _ := strings.Cut(lines, reference+" ")
	chargeID, _, _ = strings.Cut(rest, " ")
	return chargeID, err
}

func (p provider) read(list string) (string, error) {
	data, err := os.ReadFile(filepath.Join(p.dir, list))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(data), err
}
