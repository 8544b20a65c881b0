"""Tables of images and labels, as spreadsheets and researchers save them."""
